site_name: dimwise
site_dir: build/site
strict: true
use_directory_urls: false
theme: readthedocs
hooks: [docs/hooks/pages.py]
exclude_docs: hooks/
validation:
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
