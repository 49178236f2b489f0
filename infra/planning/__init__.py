"""Decides what should exist and which calls lead there. Nothing here touches AWS, the disk or the terminal.

`overrides` turns the options into a `spec.Spec`. `rollout` compares that with a `state.AccountState`, and returns a
`steps.Plan`. Start reading there.
"""
