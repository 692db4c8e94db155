"""This package runs Python in another, confined process. It knows nothing of models or rewards.

    host                         The user's program. It may hold threads and keys, so it is never forked.
    └─ zygote                    A clean interpreter, started by `launcher`. It forks all the others.
       └─ holder                 It keeps one large context, which its workers share. A small one needs no holder.
          └─ worker              It confines itself, and runs one sandbox's cells.
             ├─ checkpoint       A sleeping copy, made after each step. It takes over if the next step is undone.
             └─ worker           A fork of the sandbox, with a checkpoint of its own.

The code of those processes is in `guest/`. Workers import this file, so it re-exports nothing. On the host, use:

    sandbox     `Sandbox`, which is the place to start reading
    limits      `SandboxOptions` and `IsolationWarning`
    results     `CellResult` and `CellStatus`
    holders     `release_contexts`
    reach       `require_out_of_reach`, which keeps files with answers from cells
    probes      `check_sandbox`, which `rlmenv doctor` runs

`step`, `clock`, `worker_handle`, `connection` and `launcher` are the parts of `Sandbox`.
"""
