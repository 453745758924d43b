# A weekly acceptance run. Copy it to .github/workflows/; README.md beside it has the set-up.
name: EFA acceptance

on:
  schedule:
    - cron: "17 6 * * 1"
  workflow_dispatch:

permissions:
  contents: read
  id-token: write

concurrency: efa-acceptance

jobs:
  accept:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # Unique to this attempt, so that teardown can touch no other cluster.
      CLUSTER: ci-${{ github.run_id }}-${{ github.run_attempt }}
      EFALAUNCH_OWNER: github/${{ github.repository }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        env:
          SOURCE: ${{ vars.EFALAUNCH_SOURCE }}
        run: python -m pip install "${SOURCE:?Set the EFALAUNCH_SOURCE variable to a path or git URL}"

      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.AWS_ROLE_ARN }}
          aws-region: ${{ vars.AWS_REGION }}

      - name: Accept
        id: accept
        # Within the hour that the credentials last.
        timeout-minutes: 55
        # Cancelling signals only the step's first process; exec makes that efalaunch.
        run: |
          if [ -f efa-baseline.json ]; then set -- --baseline efa-baseline.json; fi
          exec efalaunch accept --type p5.48xlarge --count 2 --name "$CLUSTER" --out run --yes "$@"

      - name: Renew the credentials
        if: always() && steps.accept.outcome != 'skipped'
        uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.AWS_ROLE_ARN }}
          aws-region: ${{ vars.AWS_REGION }}
          unset-current-credentials: true

      # A cancelled step is killed within seconds. This finishes its clean-up, or finds nothing.
      - name: Tear down
        if: always() && steps.accept.outcome != 'skipped'
        run: efalaunch down "$CLUSTER" --yes

      - name: Publish the summary
        if: always()
        run: if [ -f run/summary.md ]; then cat run/summary.md >> "$GITHUB_STEP_SUMMARY"; fi

      - name: Publish junit.xml, the report and the evidence
        if: always()
        uses: actions/upload-artifact@v5
        with:
          name: ${{ env.CLUSTER }}
          path: run
          if-no-files-found: ignore
