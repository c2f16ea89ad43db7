"""What can go wrong, sorted by exit status."""


class OracleError(Exception):
    """The oracle refuses to judge: a missing file, an unusable golden, an input past a limit. Exit status 2."""


class DegenerateClip(OracleError):
    """The clip cannot serve as a golden, or its known-good and known-bad clips overlap."""


class UndecodableVideo(OracleError):
    """The file is cut, corrupt or no video. `check` turns this into a failed verdict when the file is the clip."""
