"""How a job fails. The numbers are the ones that CMS users know from CRAB and WMCore."""

CMS_EXCEPTION = 8001
NO_RELEASE = 10034
CONFIGURATION = 10040
BAD_SANDBOX = 10042
NO_EXECUTABLE = 50110
CANNOT_EXECUTE = 50111
BAD_REPORT = 50115
TERMINATED = 50669
NO_OUTPUT = 60302
STAGE_OUT = 60307
STAGE_OUT_FORBIDDEN = 60322
TOO_MUCH_OUTPUT = 60323
STAGE_OUT_TIMEOUT = 60403
INTERNAL = 80000
NO_PSET_HASH = 80453
UNKNOWN_ERROR = 99999


class Failure(Exception):
    """Ends the job with this exit code. The message is for the user to read."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
