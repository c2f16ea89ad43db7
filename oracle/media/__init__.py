"""Where clips come from: containers, arrays, folders of frames and folders of clips."""
