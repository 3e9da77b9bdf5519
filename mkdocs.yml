# The manual as a site. `make docs` builds it into site/, and any warning fails the build.
site_name: trainctl

theme:
  name: material
  font: false # fonts would be fetched from Google
  features: [content.code.copy, navigation.footer, search.highlight]

plugins: [search]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# A new page needs one line here, and a row in docs/index.md. Its title is its first heading.
nav:
  - Overview: index.md
  - installation.md
  - tutorial.md
  - Train a model:
      - guides/photos.md
      - guides/segmentation.md
      - guides/detection.md
      - guides/tables.md
      - guides/text.md
      - guides/language-models.md
      - guides/chat.md
      - guides/vilt.md
      - guides/vilt-tasks.md
      - guides/cifar.md
      - guides/imagenet.md
  - Set up training:
      - guides/configuration.md
      - guides/data.md
      - guides/shards.md
      - guides/validation.md
      - guides/finetuning.md
      - guides/optimization.md
      - guides/algorithms.md
  - Run it:
      - guides/checkpoints.md
      - guides/gpu.md
      - guides/distributed.md
      - guides/sweeps.md
      - guides/monitoring.md
      - guides/logging.md
      - guides/runs.md
  - Use the result:
      - guides/evaluate.md
      - guides/predict.md
      - guides/export.md
      - guides/serving.md
  - Bring your own code:
      - guides/extending.md
      - guides/custom-data.md
      - guides/custom-algorithms.md
      - guides/python.md
  - Reference:
      - reference/commands.md
      - Config:
          - reference/config/keys.md
          - reference/config/recipes.md
          - reference/config/task.md
          - reference/config/model.md
          - reference/config/data.md
          - reference/config/optimizer.md
          - reference/config/scheduler.md
          - reference/config/algorithm.md
          - reference/config/callback.md
          - reference/config/logger.md
          - reference/config/launcher.md
      - reference/python.md
      - reference/input-formats.md
      - reference/output-formats.md
      - reference/limits.md
      - reference/security.md
      - reference/migrating.md
  - status.md
  - performance.md
  - architecture.md
