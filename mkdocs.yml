site_name: gpupca
site_dir: build/manual
strict: true
use_directory_urls: false # so that the site also opens from the disk
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, benchmarks/README.md, examples, gpupca]

theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py:PublicApi]
            docstring_style: numpy
            docstring_section_style: list
            filters: public
            heading_level: 3
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_toc_entry: false
            show_source: false

# Paths are those of the repository: see docs/hooks.py.
nav:
  - Home: README.md
  - Fit a PCA:
      - docs/pca.md
      - docs/inputs.md
      - docs/choosing-k.md
      - docs/pictures.md
      - docs/migrating.md
      - docs/examples.md
  - Shrink a search index:
      - docs/codes.md
      - docs/rotation.md
  - Reduce files:
      - docs/command-line.md
      - docs/files.md
  - Scale up:
      - docs/gpu.md
      - docs/streams.md
      - docs/distributed.md
  - Work with networks:
      - docs/activations.md
      - docs/training.md
      - docs/functional.md
  - Related methods:
      - docs/whitening.md
      - docs/distances-and-kernels.md
      - docs/autoencoder.md
  - Serve a model:
      - docs/deploying.md
      - docs/file-format.md
  - Reference:
      - docs/api.md
      - docs/accuracy.md
      - docs/performance.md
      - benchmarks/README.md
      - docs/architecture.md
      - CHANGELOG.md
not_in_nav: |
  /examples/
  /LICENSE
