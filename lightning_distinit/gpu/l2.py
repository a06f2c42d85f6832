"""Sets the L2 fetch granularity, which is how many bytes the GPU reads from memory on a cache miss."""

import ctypes

SIZES = (32, 64, 128)
_MAX_L2_FETCH_GRANULARITY = 5  # In the driver's CUlimit.


def granularity(size: int | None = None) -> int:
    """Set the size, if given, on this thread's current device, and return what the driver reports.

    Raises ``OSError`` if the driver can't do either.
    """
    actual = ctypes.c_size_t()
    try:
        # Use the driver's library, because pip's CUDA runtime has no unversioned file name.
        driver = ctypes.CDLL("libcuda.so.1")
        status = driver.cuCtxSetLimit(_MAX_L2_FETCH_GRANULARITY, ctypes.c_size_t(size)) if size else 0
        status = status or driver.cuCtxGetLimit(ctypes.byref(actual), _MAX_L2_FETCH_GRANULARITY)
    except AttributeError as error:
        raise OSError(str(error)) from None
    if status:
        raise OSError(f"CUDA error {status}")
    return actual.value


def apply(choice: int | str) -> tuple[int | None, str | None]:
    """Apply the user's choice, and return the size in effect and any notice. ``"auto"`` sets nothing yet."""
    size = choice if isinstance(choice, int) else None
    try:
        actual = granularity(size)
    except OSError as error:
        return None, notice(choice, str(error))
    return actual, None if size in (None, actual) else notice(choice, f"the driver kept {actual}")


def notice(choice: int | str, cause: str) -> str:
    return f"l2_fetch_granularity={choice!r} had no effect ({cause}). Pass None to leave it alone."
