site_name: packtune
strict: true
use_directory_urls: false  # so that the site opens from a folder, with no server
exclude_docs: "*.py"
theme:
  name: readthedocs
  highlightjs: false  # it would come from a CDN
extra_css: [tables.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Guides:
      - guides/envs.md
      - guides/algorithms.md
      - guides/simulators.md
      - guides/agents.md
      - guides/games.md
      - guides/goals.md
      - guides/own-algorithm.md
      - guides/own-trainer.md
      - guides/search.md
      - guides/ranking.md
      - guides/resuming.md
      - guides/gpus.md
      - guides/slurm.md
      - guides/clusters.md
  - Reference:
      - reference/spec.md
      - reference/parameters.md
      - reference/commands.md
      - reference/results.md
      - reference/folder.md
  - Internals:
      - internals/performance.md
      - internals/architecture.md
      - internals/extending.md
