"""VTK's file formats, and the conversion of VTK data sets that other readers share."""
