name: Gate comment

# A gate runs the pull request's code, so its token can only read. This workflow can write, and so it runs as the default
# branch has it, checks nothing out, and takes the gate's summary as text and nothing else.
on:
  workflow_run:
    workflows: [CPU gate, GPU gate]
    types: [completed]

permissions:
  actions: read
  pull-requests: write

concurrency:
  group: comment-${{ github.event.workflow_run.head_sha }}-${{ github.event.workflow_run.workflow_id }}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    timeout-minutes: 5
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      RUN: ${{ github.event.workflow_run.id }}
      RUN_URL: ${{ github.event.workflow_run.html_url }}
      GATE: ${{ github.event.workflow_run.workflow_id }}
      HEAD: ${{ github.event.workflow_run.head_sha }}
      HEAD_REPO: ${{ github.event.workflow_run.head_repository.full_name }}
    steps:
      - name: Post or update the summary
        shell: bash
        run: |
          # GitHub says which pull request this is, and not the artifact. One that has moved on gets no stale comment.
          pulls=$(gh api --paginate "repos/$GH_REPO/pulls?state=open&per_page=100" \
            --jq '.[] | select(.head.sha == env.HEAD and .head.repo.full_name == env.HEAD_REPO) | .number')
          export MARK="<!-- strata-gate $GATE -->"
          printf '%s\n[The gate](%s) of %s, as the code of this pull request reports it:\n\n' "$MARK" "$RUN_URL" "$HEAD" > body.md
          if gh run download "$RUN" --name summary --dir artifact && [ -f artifact/summary.md ] && [ ! -L artifact/summary.md ]; then
            head -c 60000 artifact/summary.md | sed 's/</\&lt;/g; s/@/@\&#8203;/g' | head -c 62000 >> body.md || true
          else
            echo "It ended without a summary." >> body.md
          fi
          for pull in $pulls; do
            ours=$(gh api --paginate "repos/$GH_REPO/issues/$pull/comments" \
              --jq '.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id' | tail -n 1)
            if [ -n "$ours" ]; then
              gh api --silent --method PATCH "repos/$GH_REPO/issues/comments/$ours" --field body=@body.md
            else
              gh api --silent --method POST "repos/$GH_REPO/issues/$pull/comments" --field body=@body.md
            fi
          done
