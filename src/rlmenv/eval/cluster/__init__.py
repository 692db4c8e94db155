"""Play episodes on a Ray cluster. Importing this does not import Ray."""

from rlmenv.eval.cluster.driver import Cluster

__all__ = ["Cluster"]
