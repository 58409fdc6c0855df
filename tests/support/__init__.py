"""What tests share: the command runner, and one fake for each thing that can't be had offline."""
