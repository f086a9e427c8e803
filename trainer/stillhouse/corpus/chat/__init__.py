"""From records to chats, and from chats to weighted tokens."""
