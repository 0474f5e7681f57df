"""The one training loop and what plugs into it. All of this runs in the child process."""
