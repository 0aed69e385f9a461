# The hooks run the versions that `make test` installs in .venv, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: codespell
        name: codespell
        entry: .venv/bin/codespell
        language: system
        types: [text]
        exclude: ^tests/data/
