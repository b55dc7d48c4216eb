# Zensical's configuration. scripts/docs adds README.md as index.md, and the API reference.
site_name: interp
site_description: Inspect and steer vision-language models.
use_directory_urls: false # So that the pages also open from disk; search needs a server.
extra_css: [site.css]

nav:
  - Get started:
      - Overview: index.md
      - 8_explaining_a_hallucination.md
      - concepts.md
      - transformer-lens.md
      - glossary.md
  - Inspect:
      - models.md
      - generating.md
      - prompts.md
      - toolbox.md
      - attribution.md
      - components.md
      - detection.md
      - latents.md
      - labels.md
      - mining.md
      - views.md
      - explorer.md
  - Intervene:
      - interventions.md
      - decoding.md
      - mitigations.md
  - Evaluate:
      - data.md
      - scoring.md
      - metrics.md
      - benchmark.md
      - running.md
      - papers.md
      - commands.md
  - Notebooks:
      - 1_first_look.md
      - 2_exploring_latents.md
      - 3_sweeping_layers.md
      - 4_paragraph_breaks.md
      - 5_attribution.md
      - 6_recheck.md
      - 7_your_own_task.md
  - Measurements:
      - results.md
      - study.md
      - performance.md
  - Contribute:
      - architecture.md
      - families.md

theme:
  font: false # The default fonts load from Google's servers.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - admonition
  - attr_list
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..] # Relative to cache/docs, where the site is built.
          options:
            allow_inspection: false # Parse the source, and never import it.
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            inherited_members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
