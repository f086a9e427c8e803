"""What is trained. base.py has the contract.

Each folder is a task: its recipe.py has RECIPE and imports nothing heavy, and its task.py has TASK.
"""
