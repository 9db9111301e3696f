from apex_adapt.compat import populate as _populate

_populate(__name__)
