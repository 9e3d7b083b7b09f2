"""What the commands in bench/ share, so that each holds only its cases, its measurement and its plots."""
