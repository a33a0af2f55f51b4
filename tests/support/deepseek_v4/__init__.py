"""What DeepSeek V4 and V4.1 need to run on the CPU platform, with their attention on our kernel."""
