site_name: agent-microvm
site_description: Run the code that AI agents write in Firecracker microVMs on your own host.
strict: true
use_directory_urls: false # so that the built site opens from a folder
exclude_docs: /_build/
hooks: [docs/_build/repository.py]
watch: [agent_sandbox, integrations, README.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_build/signatures.py]
            filters: ["!^_", "!^of$"]
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - quickstart.md
  - concepts.md
  - Guides:
      - guides/analyse-data.md
      - guides/ship-a-service.md
      - guides/host-tools.md
      - guides/coding-agent.md
      - guides/lock-down.md
      - guides/deploy.md
      - repository/cookbook/README.md
      - e2b.md
  - Frameworks:
      - repository/integrations/langchain/README.md
      - repository/integrations/llamaindex/README.md
      - repository/integrations/openai_agents/README.md
      - repository/integrations/mcp/README.md
  - Topics:
      - agents.md
      - sandbox.md
      - snapshots.md
      - policy.md
      - images.md
      - languages.md
      - rendering.md
      - audit.md
      - backends.md
      - kubernetes.md
      - hosts.md
      - security.md
  - Reference:
      - reference/index.md
      - reference/sandbox.md
      - reference/result.md
      - reference/policy.md
      - reference/image.md
      - reference/scopes.md
      - reference/integrations.md
      - reference/errors.md
      - reference/formats.md
      - cli.md
      - settings.md
      - limits.md
      - troubleshooting.md
  - Internals:
      - internals/architecture.md
      - internals/extending.md
      - internals/performance.md
      - internals/rendering.md
      - internals/tested.md
      - repository/CONTRIBUTING.md
