"""The errors that hfx raises."""


class HfxError(Exception):
    """A refusal or failure. The message names the cause and, where there is one, the cure."""


class MissingError(HfxError):
    """A folder, bucket, repository or file does not exist."""


class OutageError(HfxError):
    """A remote store failed in a way that may pass, so finished work is worth keeping."""


class DiskFullError(HfxError):
    """A disk has no room left, so unfinished work must give its space back."""


class CardChangedError(HfxError):
    """Another writer replaced the card since it was read."""


class StoppedError(HfxError):
    """A task gave up because the call was interrupted or another task failed."""
