import builtins
import os
import random
import subprocess
from itertools import product

import pytest

from tests.inputs.packing import KEY, KEY_HEADER


def test_a_repository_loads_without_its_clutter(write, load, notices):
    kept = {".gitignore": "build/\n", "pkg/__init__.py": "", "pkg/my module.py": "x = 1\n"}
    write(
        kept
        | {".git/HEAD": "ref", "build/out.txt": "x", ".env": "A=1"}
        | {f"img/{n}.png": b"\x89PNG" for n in range(5)}
    )
    assert load(".") == kept
    assert sorted(notices) == [
        "Left out (binary): img/0.png, img/1.png, img/2.png and 2 more",
        "Left out (ignored by .gitignore): build/",
        "Left out (may hold secrets): .env",
        "Left out (version control): .git/",
    ]


def test_secrets_stay_out_of_folders_and_globs(write, load):
    secrets = [
        ".env",
        ".ENV.local",
        "prod.env",
        ".env.bak",
        ".ssh/config",
        "id_rsa",
        ".npmrc",
        "tls.key",
        "secrets.yml",
    ]
    keys = {"deploy": KEY, "account.json": f'{{"private_key": "{KEY_HEADER}\\nbm90"}}'}
    kept = {
        ".env.example": "A=",
        "env.py": "x",
        "id_rsa.pub": "x",
        "parse.py": f'HEADER = "{KEY_HEADER}"',
        "secrets.py": "x",
    }
    write(dict.fromkeys(secrets, "hunter2") | keys | kept)
    assert load(".") == load("*", ".*") == kept


def test_a_named_file_is_taken_whatever_the_folder_says(write, load, notices):
    write({".gitignore": "*.log\n", "a.log": "log", ".env": "A=1"})
    assert (load("a.log"), load(".env"), notices) == ("log", "A=1", [])
    assert list(load(".", "a.log", ".env")) == [".env", ".gitignore", "a.log"]
    assert notices == ["Loaded because it was named, but may hold secrets: .env"]


def test_links_never_lead_out_and_fifos_never_block(write, load, notices):
    write({"outside/x.txt": "private", "in/a.txt": "a", "in/.env": "A=1"})
    links = {
        "file": "../outside/x.txt",
        "folder": "../outside",
        "self": ".",
        "loop": "loop",
        "conf": ".env",
        "ok": "a.txt",
    }
    for name, target in links.items():
        os.symlink(target, f"in/{name}")
    os.mkfifo("in/fifo")
    os.mkfifo("in/.gitignore")
    os.symlink("in", "shortcut")
    assert load("in") == load("shortcut") == load("in/**/*") == {"a.txt": "a", "ok": "a"}
    assert "Left out (link that leads out of the folder): file, folder" in notices
    assert "Left out (pipe, socket or device): .gitignore, fifo" in notices


def test_one_bad_file_is_a_notice(write, load, refusal, notices, monkeypatch):
    write({"good": "fine", "cut.gz": b"\x1f\x8b\x08", "long": "x" * 200, "weights": b"\0\1" * 49, "locked": "x"})
    real_open = open

    def guarded_open(path, *args, **options):  # File modes do not bind root, who often runs the tests.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real_open(path, *args, **options)

    monkeypatch.setattr(builtins, "open", guarded_open)
    assert load(".", max_bytes=100) == {"good": "fine"}
    assert [line.rpartition(": ")[2] for line in notices] == ["cut.gz", "locked", "long", "weights"]
    assert refusal("locked") == "locked cannot be read (Permission denied). Give your user read access to it."


def test_a_folder_with_nothing_to_load_says_why(write, refusal):
    write({"logs/.gitignore": "*\n", "logs/a.log": "x"})
    assert "logs holds no text to load. Left out (ignored by .gitignore): .gitignore, a.log" in refusal("logs")


def test_odd_names_are_safe_to_print_and_never_collide(write, load, notices):
    write({os.fsdecode(b"caf\xe9"): "bytes", "caf\\xe9": "backslash", "\x1b[2J\n.png": b"\x89PNG"})
    assert load(".") == {"caf\\xe9": "backslash", "caf\\xe9 (2)": "bytes"}
    assert notices == ["Left out (binary): \\x1b[2J\\n.png"]


def test_a_subfolder_inherits_the_rules_of_its_repository_unless_they_ignore_it(write, load):
    write({".git/info/exclude": "mine\n", ".gitignore": "\ufeff*.log\r\n/src/gen\r\nlogs/\r\n"})
    write(dict.fromkeys(["src/a.py", "src/a.log", "src/gen", "src/mine", "logs/day/b.log"], "x"))
    assert (list(load("src")), list(load("logs")), list(load("logs/day"))) == (["a.py"], ["day/b.log"], ["b.log"])


def test_rules_stop_at_the_edge_of_a_repository(write, load):
    write({".gitignore": "*.log\n", "plain/a.log": "x", "repo/.git/HEAD": "x", "repo/b.log": "x"})
    assert list(load("plain")) == ["a.log"]
    assert list(load(".")) == [".gitignore", "repo/b.log"]


def random_rules(rng):
    parts = ["a", "b", "*", "**", "*.log", "x.log", "?", "[ab]", "[!a]", "c d", "[[:digit:]]", "\\#", "a*"]
    lines = (
        rng.choice(["", "", "!"])
        + rng.choice(["", "", "/"])
        + "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3])))
        + rng.choice(["", "", "/", " "])
        for _ in range(rng.randint(1, 4))
    )
    return "\n".join(lines)


# Each is the text of a `.gitignore`, and that of another in the folder `a` below it.
USUAL_RULES = [
    ("*\n!*/\n!*.log", ""),
    ("a/**\n!a/x.log", ""),
    ("a/\n!x.log", "!1"),
    ("/*\n!/a\n/a/*\n!/a/a", ""),
    ("a/**/", ""),
    ("/*\n!/a/", ""),
    ("a/*\n!a/b/", ""),
    ("\\#\n#1", ""),
    ("*.log", "!x.log"),
    ("*.log", "!a/"),
    ("b/", "/1\n*\n!.gitignore"),
]


@pytest.mark.parametrize("seed", range(2))
def test_ignore_rules_agree_with_git(write, load, seed):
    rng = random.Random(seed)
    files = ["".join(parts) for parts in product(["", "a/", "a/a/", "b/", "b/a/"], ["x.log", "c d", "1", "#"])]
    cases = [*USUAL_RULES, *((random_rules(rng), random_rules(rng)) for _ in range(25))]
    for case, (outer, inner) in enumerate(cases):
        write({f"{case}/{name}": "x" for name in [*files, "a/b"]})
        write({f"{case}/.gitignore": outer, f"{case}/a/.gitignore": inner})
    git = ["git", "-c", f"core.excludesFile={os.devnull}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    subprocess.run([*git, "init", "-q"], check=True, env=environment)
    listing = subprocess.check_output([*git, "ls-files", "-z", "--others", "--exclude-standard"], env=environment)
    assert list(load(".")) == sorted(listing.decode().split("\0")[:-1])


def test_a_malformed_rule_is_passed_over(write, load):
    write({".gitignore": "[\n[z-a]\n!\n/\nend\\\n*.log\n", "a.log": "x", "a.txt": "x"})
    assert list(load(".")) == [".gitignore", "a.txt"]
