"""What was recorded (`run`) and what is concluded from it (`report`)."""
