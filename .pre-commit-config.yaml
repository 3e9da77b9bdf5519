# The checks of `make lint`, with the tools that it installs into .venv, so that the two cannot disagree.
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
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(trainctl/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(trainctl/.*\.py|pyproject\.toml)$
        pass_filenames: false
        stages: [pre-push] # too slow for every commit
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
