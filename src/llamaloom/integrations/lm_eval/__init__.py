"""A backend for lm-evaluation-harness. Importing it registers the model type "llamaloom"."""

from llamaloom.host.extras import require

require("eval", "lm_eval")

from llamaloom.integrations.lm_eval.backend import HarnessModel  # noqa: E402

__all__ = ["HarnessModel"]
