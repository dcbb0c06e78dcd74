"""Episodes of an export, whether its rows are episodes or steps.

`roles` says what each column is to an episode, `index` finds the episodes among the rows, `windows`
reads some steps of one, and `values` gives them the form of their source. Converting follows the
same rules, in `steps` and `roles`.
"""
