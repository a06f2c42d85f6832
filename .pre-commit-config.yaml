# To turn these on: pip install pre-commit && pre-commit install
# The hooks call make, so they run the same tools and settings as CI.
repos:
  - repo: local
    hooks:
      - id: format
        name: make format
        entry: make format
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: lint
        name: make lint
        entry: make lint
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: whitespace
        name: no trailing whitespace or conflict markers
        entry: git diff --cached --check
        language: system
        pass_filenames: false
