# `make hooks` installs these. They run the locked tools in .venv, as `make lint` does.
minimum_pre_commit_version: "4.7.0"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: unsupported
        files: ^(src/.*\.py|pyproject\.toml)$
        pass_filenames: false
