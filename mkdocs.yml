# Zensical builds the manual from this file: `zensical build`.
site_name: openood-replicas
use_directory_urls: false  # so that site/index.html opens without a server

theme:
  font: false  # or the pages would load fonts from another host
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Using it with OpenOOD: openood.md
      - The leaderboard: leaderboard.md
      - Your own method: own-methods.md
      - Data and benchmarks: data.md
      - Checkpoints and backbones: networks.md
      - Features and arrays: arrays.md
      - Saved detectors: deployment.md
      - Tables and figures: reports.md
      - Training: training.md
  - Methods and results:
      - Methods: methods.md
      - Results: results.md
      - Speed and precision: speed.md
  - Reference:
      - Python API: api.md
      - Files, the cache and limits: formats.md
      - Adding to it: extending.md

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
