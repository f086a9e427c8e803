"""`distill_hidden`: a student and an adapter that replace the teacher's hidden states."""
