"""What ``torch.save`` writes, read without torch and without running anything in the file."""
