# The documentation site: `mkdocs serve -f .mkdocs.yml`, with the `docs` extra installed.
site_name: mp-kernels
site_description: Mixed precision for JAX
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.top]

validation:
  links:
    anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            docstring_style: google
            heading_level: 2
            members_order: __all__
            preload_modules: [mp_kernels]
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: public
            merge_init_into_class: true
            extensions: [docs/site_hooks.py]
