"""`distill_logits`: a student that learns the teacher's next-token distribution."""
