"""The parsers that the tool call formats share.

A call is announced only once it names a tool on offer and its arguments have opened. Whatever a parser has taken and
not claimed when it returns goes back to the caller as content.
"""
