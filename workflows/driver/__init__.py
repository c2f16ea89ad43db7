"""From a command line to an exit status: settle, check, launch, execute, judge."""
