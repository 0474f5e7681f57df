# Expectations of your own, beside the built-in ones. docs/verdicts.md lists each table's columns.
data: []
steps: []
run: []
findings: []
