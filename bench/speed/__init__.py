"""The benchmark, `python -m bench`. See docs/performance.md.

In reading order: `sets` (what is measured), `case` (what a case provides, as `operators`, `decoding`,
`modules` and `sweep` do), `measure` (check, then time), `graphs` (CUDA graphs),
`command` (processes and files).
"""
