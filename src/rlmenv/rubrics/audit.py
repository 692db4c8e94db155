"""The audit's public names. Its code is in `rlmenv.audit`, because it plays whole episodes.

Nothing else in `rlmenv.rubrics` imports this module, so rubrics still load without the sandbox or the runner.
"""

from rlmenv.audit import audit_rubric
from rlmenv.audit.playing import MakeStep as MakeStep
from rlmenv.audit.report import AuditReport, Finding, Probe
from rlmenv.audit.trials import Trial as Trial

__all__ = ["AuditReport", "Finding", "Probe", "audit_rubric"]
