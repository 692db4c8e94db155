"""What a model is shown of its input before it runs any code: its name, format and size, and a sample."""

from rlmenv.rlm.overview.describing import Format, Overview

__all__ = ["Format", "Overview"]
