"""Reports as HTML pages. Each ``*_page`` module is a way in, and fills its template through `environment`.

The other modules work out the charts, in percentages so that they fit any screen, and the data of the layer table. All
numbers are written here: the scripts in ``templates/`` format none.
"""
