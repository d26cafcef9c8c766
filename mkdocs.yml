site_name: otaflsim
site_description: Federated learning over simulated radio waveforms
# Plain .html addresses, so that site/index.html opens without a server.
use_directory_urls: false
exclude_docs: |
  /generators/
  /hooks/
watch: [README.md]

nav:
  - Home: index.md
  - Start here:
      - Installing and running: running.md
      - System model: system-model.md
      - "Tutorial: a channel sweep": tutorial-sweep.md
      - Gallery: gallery.md
      - From a paper to a config: system-models.md
  - Model the radio:
      - "Tutorial: from the textbook to NR": tutorial-radio.md
      - What is idealised: assumptions.md
      - Choosing a scheme: choosing.md
      - Links: links.md
      - Schemes for harder radios: schemes.md
      - The digital link: digital.md
      - Signals and costs: signals.md
      - Channels: channels.md
      - Link budget, pilots and hardware: radio.md
      - Clients with several antennas: antennas.md
      - Surfaces, neighbouring cells and attackers: surroundings.md
      - The downlink: downlink.md
  - Train:
      - Data: data.md
      - Models and algorithms: learning.md
      - Scheduling, compression and scaling: scheduling.md
      - Time, devices and protocols: time.md
      - Inside a round: inspect.md
  - Compare:
      - "Tutorial: a fair comparison": tutorial-comparison.md
      - Sweeps: sweeps.md
      - Tuning and equal cost: tuning.md
      - Figures and tables: figures.md
  - Extend:
      - "Tutorial: a method of your own": tutorial-method.md
      - Writing a plug-in: extending.md
      - Validating a link: validation.md
      - Your own training loop: training-loop.md
  - Go to hardware:
      - Recordings and software-defined radios: recordings.md
  - Reference:
      - Glossary: glossary.md
      - Config keys: config.md
      - Python API: api.md
      - Limits and faults: limits.md
  - Results:
      - Reproducing them: reproduction.md
      - OTA-FOMAML: fomaml.md
      - MetaVers: metavers.md
      - Baselines: baselines.md
      - Convergence bounds: theory.md
      - Other papers: papers.md
      - Time and joules to an accuracy: clock-studies.md
      - Studies: examples.md
      - Performance: performance.md
  - Project:
      - Architecture and contributing: architecture.md
      - Changelog: repository/CHANGELOG.md
      - Sources and credits: credits.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - docs/hooks/repository.py
  - docs/hooks/equations.py

plugins:
  - search
