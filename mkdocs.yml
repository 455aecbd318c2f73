site_name: jaxcp
theme:
  name: material
  font: false
nav:
  - Start: index.md
  - choosing.md
  - Guides: [detect.md, screening.md, monitoring.md, tables.md, command-line.md, segmentation.md, sweeps.md, study.md, samplers.md, counts.md, streams.md, experiments.md, trees.md]
  - extending.md
  - limits.md
  - moving.md
  - reference.md
  - Accuracy and speed: [accuracy.md, speed.md, gpu.md]
  - contributing.md
exclude_docs: examples/
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $docs_dir
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_docstring_attributes: true
            members_order: source
            heading_level: 3
