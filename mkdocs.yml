site_name: tdl
site_description: Eligibility traces and model-based planning in JAX

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Start:
      - tutorial.md
      - jit.md
      - embedding.md
      - testing.md
      - debugging.md
  - Learn:
      - agents.md
      - rules.md
      - off-policy.md
      - streaming.md
      - linear.md
      - average-reward.md
      - memory.md
      - planning.md
      - features.md
  - Tasks:
      - environments.md
      - recorded.md
      - exact.md
  - Experiment:
      - sweeps.md
      - long-sweeps.md
      - comparisons.md
      - functions.md
      - gpu.md
      - command-line.md
      - inspecting.md
      - drawing.md
      - analysis.md
      - reports.md
      - studies.md
  - Inside:
      - performance.md
      - benchmarks.md
      - architecture.md
      - compiler.md
  - API reference:
      - api/core.md
      - api/agents.md
      - api/rules.md
      - api/parts.md
      - api/envs.md
      - api/planning.md
      - api/values.md
      - api/sweeps.md
      - api/jit.md
      - api/testing.md

# Under --strict, a page that is missing from the list above fails the build, as does a dead link.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode  # Keeps λ, as GitHub does.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Read from the source and the stubs, so that a build imports nothing.
            allow_inspection: false
            docstring_options: { warnings: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false
