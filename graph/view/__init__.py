"""Pictures, outlines and reports of a graph.

`flow` finds what feeds each node, `boxes` nests the nodes in modules and `repeats`, `captions` says
what is written on a box and `faces` draws it, `layout` orders the contents of one box, and
`drawing` turns that into SVG. `fold.js` does the last step again in the browser whenever a box is
opened or folded.
"""
