site_name: slabloader
site_dir: build/site
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tasks: [speed-up.md, fast-samples.md, datasets.md, gpu.md, faults.md, resume.md, long-jobs.md, frameworks.md]
  - Reference:
      - reference/loader.md
      - reference/collator.md
      - reference/datasets.md
      - reference/frameworks.md
      - reference/known.md
      - reference/slabloader.md
      - reference/scripts.md
      - reference/slabwatch.md
      - reference/jobs.md
  - Background: [benchmarks.md, compatibility.md, how-it-works.md, development.md]
