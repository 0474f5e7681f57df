"""The rules that turn runs into verdicts, for one run and for a fleet alike."""
