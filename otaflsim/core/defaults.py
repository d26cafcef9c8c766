"""Which keys of a table are not at their defaults."""

from otaflsim.core.settings import Settings


def changed_keys(settings: Settings, usual: object = None) -> list[str]:
    """The dotted keys that differ from ``usual``, if it is of the same kind, or from the defaults.

    Values are compared, since a resolved config such as a run folder's gives every key.
    """
    keys = []
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if value is None and field.default is None:  # not given, as when it yields to another key
            continue
        if type(usual) is type(settings):
            default = getattr(usual, name)
        else:
            default = field.get_default(call_default_factory=True, validated_data=vars(settings))
        if isinstance(value, Settings) and (inner := changed_keys(value, default)):
            keys += [f"{name}.{key}" for key in inner]
        elif value != default:
            keys.append(name)
    return keys
