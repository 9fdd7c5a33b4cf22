# The manual as a site. `mkdocs serve` shows it, and tools/lint builds it.
site_name: gradplan
site_dir: build-site
use_directory_urls: false  # so that it also opens from a folder
strict: true
theme: readthedocs
extra_css: [site.css]
hooks: [tools/site_pages.py]
watch: [README.md, CHANGELOG.md, frontend/python/gradplan]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [frontend/python]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            members_order: source
            filters: ["!^_"]

nav:
  - Start:
      - What it is: index.md
      - install.md
      - start.md
  - Guides:
      - jit.md
      - lightning.md
      - transformers.md
      - shapes.md
      - memory.md
      - cuda.md
      - replicas.md
      - large-models.md
      - shipping.md
      - troubleshooting.md
      - comparison.md
  - Reference:
      - api.md
      - options.md
      - from-pytorch.md
      - operators.md
      - models.md
      - numerics.md
      - benchmarks.md
      - running.md
      - compiling.md
      - description-format.md
      - c-api.md
      - changelog.md
  - Internals:
      - architecture.md
      - passes.md
      - memory-planning.md
      - ranks.md
      - ir.md
      - plan-format.md
      - cuda-runtime.md
      - cuda-kernels.md
      - cuda-tuning.md
      - simulator.md
      - gpu-check.md
      - extending.md
      - contributing.md
