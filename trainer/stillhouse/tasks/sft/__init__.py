"""`sft`: fine-tuning on chats."""
