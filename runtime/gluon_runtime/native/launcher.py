"""The source of the native launcher. Python never runs these functions: `gluon.codegen.host` compiles them.

Every value is a 64-bit word: a number, an address or a Python object. `p[i]` is the i-th word at p, and the annotation
of a variable names the words that it points to. `c.f(...)` calls the C function f.

One call reads its arguments into a key and a list of values, and finds a `Recipe` by that key. The recipe has the bytes
of one or more launches, and says where the values go. Until the first of them is submitted, a function that returns 0
gives up, and the call goes to Python, which alone words the errors.
"""

# mypy: ignore-errors

from __future__ import annotations

from typing import Any, NamedTuple

from gluon_runtime.cuda import LARGE_TENSOR_BIT, MAP_SIZE, SMALL_TENSOR

c = stack = sizeof = int32 = fp32 = imports = None  # the compiler supplies these

# CPython's objects, as far as its own macros read them.
TYPE, LENGTH, FLOAT_VALUE = object.__basicsize__ // 8 - 1, object.__basicsize__ // 8, object.__basicsize__ // 8
ITEMS, CONTENTS = tuple.__basicsize__, bytes.__basicsize__ - 1

MOST_KEY_WORDS, MOST_VALUES, MOST_OBJECTS, MOST_BYTES = 512, 256, 128, 12 << 10

# How an argument is read: all of it goes into the key, or only what a kernel is specialized on.
EXACT, SPECIALIZED, GRID, STREAM = range(4)

# The codes of kinds. A compound constant is frozen anew at each call, so it is read only where one is expected.
TUPLE, LIST, ARRAY, DESCRIPTOR, CONSTANT, COMPOUND, UNREADABLE = range(7)

DIVISIBILITY = 16
FP32 = -4  # in place of a move's size


class Owner(NamedTuple):
    """The `self` of one callable."""

    imports: bytes  # the addresses of the C functions
    kinds: dict[type, Kind]  # never loses an entry, so a type's address stands for it
    kind_of: Any  # adds to `kinds`, and gives the entry
    numbers: dict[int, tuple[int, Any]]  # the number that stands for a constant, by its id
    number_of: Any
    expected: type  # exceptions that only make a call give up
    contexts: tuple[Any, ...]  # functions whose results belong to every key
    forms: dict[tuple[str, ...], dict[int, Form]]  # by the keywords and the count of other arguments
    no_keywords: tuple[()]
    fallback: Any


class Form(NamedTuple):
    modes: bytes  # a word for each argument
    recipes: dict[bytes, Recipe]


class Kind(NamedTuple):
    """How to read the objects of one type."""

    code: int
    exchange: int = 0  # DLPack's function from an array to a `Tensor`, if there is one
    glances: tuple[Any, ...] = ()  # by mode, functions from an array to its address and the integers of its key
    fields: tuple[str, ...] = ()  # of a descriptor: its base, shape and strides, and then its constants


class Recipe(NamedTuple):
    guards: tuple[Any, ...]  # functions that must give true
    names: tuple[str, ...]  # of the arguments after the grid, and
    defaults: dict[str, Any]  # the other entries of the dict that a grid function gets
    stream: Any  # a function, of the argument `stream` if there is one
    allocators: tuple[Any, ...]
    template: bytes
    moves: bytes
    maps: bytes
    steps: bytes
    recover: Any  # (the step's number, the driver's status, the buffer) repeats a launch that failed, or raises
    finish: Any  # from the arguments and the new arrays to the result


class Move(NamedTuple):
    """Copies a value into the buffer, if it lies from `least` to `most` and is a multiple of `unit`."""

    source: int
    offset: int
    size: int
    least: int
    most: int
    unit: int
    factor: int


class Map(NamedTuple):
    """Turns the address at `offset` into a tensor map, with the extents and strides that follow that."""

    offset: int
    strides: int  # their offset
    rank: int
    itemsize: int
    encode: int  # cuTensorMapEncodeTiled, and its other arguments
    type: int
    box: int
    steps: int
    swizzle: int
    l2: int
    fill: int


class Step(NamedTuple):
    """One launch."""

    start: int  # in the buffer; its other offsets count from there
    submit: int  # cuLaunchKernelEx
    function: int
    config: int
    pointers: int  # the offset of a list with each parameter's offset
    count: int


class Tensor(NamedTuple):
    """DLPack's DLTensor."""

    data: int
    device: int
    rank_and_dtype: int
    shape: int
    strides: int
    byte_offset: int


class Call(NamedTuple):
    """A call in progress. Its values are those of the arguments, the grid, the stream, and the new arrays."""

    owner: Owner
    key: int
    key_length: int
    values: int
    value_count: int
    objects: int  # the arguments, and then the new arrays, which the call owns
    argument_count: int
    object_count: int
    grid: Any
    stream: Any


def enter(self: int, arguments: int, count: int, keywords: int) -> int:
    """A function of CPython's kind METH_FASTCALL | METH_KEYWORDS."""
    global imports
    owner: Owner = self + ITEMS
    imports = owner.imports + CONTENTS
    call: Call = stack(sizeof(Call))
    call.owner = owner
    call.key = stack(8 * MOST_KEY_WORDS)
    call.values = stack(8 * MOST_VALUES)
    call.objects = stack(8 * MOST_OBJECTS)
    call.key_length = call.value_count = call.argument_count = call.object_count = call.grid = call.stream = 0
    buffer = stack(MOST_BYTES)
    found = find(call, arguments, count, keywords or owner.no_keywords)
    recipe: Recipe = found + ITEMS
    is_ready = found and gather(call, recipe) and fill(call, recipe, buffer)
    result = 0
    if is_ready and submit(recipe, buffer):
        result = c.PyObject_Vectorcall(recipe.finish, call.objects, call.object_count, 0)
    for i in range(call.argument_count, call.object_count):
        c.Py_DecRef(call.objects[i])
    c.Py_DecRef(found)
    if is_ready or (c.PyErr_Occurred() and not int32(c.PyErr_ExceptionMatches(owner.expected))):
        return result
    c.PyErr_Clear()
    return c.PyObject_Vectorcall(owner.fallback, arguments, count, keywords)


def find(call: Call, arguments: int, count: int, keywords: int) -> int:
    """A new reference to the call's recipe."""
    owner: Owner = call.owner
    by_count = c.PyDict_GetItemWithError(owner.forms, keywords)
    found = by_count and look_up(by_count, count)
    if not found:
        return 0
    form: Form = found + ITEMS
    call.argument_count = call.object_count = count + keywords[LENGTH]
    c.memcpy(call.objects, arguments, 8 * call.object_count)
    c.Py_IncRef(found)  # reading may run Python, and so other threads
    key = read_call(call, form.modes + CONTENTS) and c.PyBytes_FromStringAndSize(call.key, 8 * call.key_length)
    recipe = key and c.PyObject_GetItem(form.recipes, key)
    c.Py_DecRef(key)
    c.Py_DecRef(found)
    return recipe


def look_up(table: int, number: int) -> int:
    key = c.PyLong_FromLong(number)
    found = key and c.PyDict_GetItemWithError(table, key)
    c.Py_DecRef(key)
    return found


def call_with(function: int, argument: int) -> int:
    """Passes no argument for 0."""
    arguments = stack(8)
    arguments[0] = argument
    return c.PyObject_Vectorcall(function, arguments, argument != 0, 0)


def add_to_key(call: Call, word: int) -> int:
    if call.key_length == MOST_KEY_WORDS:
        return 0
    call.key[call.key_length] = word
    call.key_length += 1
    return 1


def add_value(call: Call, word: int) -> int:
    if call.value_count == MOST_VALUES:
        return 0
    call.values[call.value_count] = word
    call.value_count += 1
    return 1


def add_integer(call: Call, value: int) -> int:
    number = c.PyLong_AsLong(value)
    return (number != -1 or not c.PyErr_Occurred()) and add_value(call, number)


def read_call(call: Call, modes: int) -> int:
    owner: Owner = call.owner
    for i in range(owner.contexts[LENGTH]):
        if not read_and_release(call, call_with((owner.contexts + ITEMS)[i], 0), EXACT):
            return 0
    for i in range(call.argument_count):
        if modes[i] == GRID:
            call.grid = call.objects[i]
        elif not read(call, call.objects[i], modes[i]):
            return 0
    return add_to_key(call, call.value_count)


def read_and_release(call: Call, value: int, mode: int) -> int:
    is_read = value and read(call, value, mode)
    c.Py_DecRef(value)
    return is_read


def read(call: Call, value: int, mode: int) -> int:
    """The commonest objects are known without a look-up."""
    if mode == STREAM:
        call.stream = value
        return add_to_key(call, value == c._Py_NoneStruct)
    if value[TYPE] == c.PyBool_Type and mode == SPECIALIZED:
        return add_to_key(call, c.PyBool_Type) and add_value(call, value == c._Py_TrueStruct)
    if value == c._Py_NoneStruct or value[TYPE] == c.PyBool_Type:
        return add_to_key(call, value)
    if not add_to_key(call, value[TYPE]):
        return 0
    if value[TYPE] == c.PyLong_Type:
        return read_integer(call, value, mode)
    if value[TYPE] == c.PyFloat_Type:
        return add_to_key(call, value[FLOAT_VALUE]) if mode == EXACT else add_value(call, value[FLOAT_VALUE])
    if value[TYPE] == c.PyTuple_Type:
        return read_items(call, value, mode)
    return read_by_kind(call, value, mode)


def read_by_kind(call: Call, value: int, mode: int) -> int:
    owner: Owner = call.owner
    found = c.PyDict_GetItemWithError(owner.kinds, value[TYPE])
    if not found and not c.PyErr_Occurred():
        found = call_with(owner.kind_of, value)
        c.Py_DecRef(found)  # the table holds it
    if not found:
        return 0
    kind: Kind = found + ITEMS
    code = c.PyLong_AsLong(kind.code)
    if code == ARRAY:
        return read_array(call, value, kind, mode) and (mode != EXACT or add_first_alias(call))
    if code == TUPLE:
        return read_items(call, value, mode)
    if code == LIST:
        copy = c.PyList_AsTuple(value)
        is_read = copy and read_items(call, copy, mode)
        c.Py_DecRef(copy)
        return is_read
    if code == DESCRIPTOR:
        return mode == SPECIALIZED and read_descriptor(call, value, kind.fields)
    return (code == CONSTANT or (code == COMPOUND and mode == EXACT)) and read_constant(call, value)


def read_integer(call: Call, value: int, mode: int) -> int:
    number = c.PyLong_AsLong(value)
    if number == -1 and c.PyErr_Occurred():
        return 0
    if mode == EXACT:
        return add_to_key(call, number)
    traits = (number == 1) | (number % DIVISIBILITY == 0) << 1 | (number == int32(number)) << 2
    return add_value(call, number) and add_to_key(call, traits)


def read_items(call: Call, items: int, mode: int) -> int:
    for i in range(items[LENGTH]):
        if not read(call, (items + ITEMS)[i], mode):
            return 0
    return add_to_key(call, 0)  # in place of a type, which ends the tuple


def read_constant(call: Call, value: int) -> int:
    owner: Owner = call.owner
    entry = look_up(owner.numbers, value)
    if entry:
        return add_to_key(call, c.PyLong_AsLong((entry + ITEMS)[0]))
    number = call_with(owner.number_of, value)
    is_read = number and add_to_key(call, c.PyLong_AsLong(number))
    c.Py_DecRef(number)
    return is_read


def read_array(call: Call, array: int, kind: Kind, mode: int) -> int:
    """Few arrays are unaligned or empty, and only Python can tell which of those are sound."""
    tensor: Tensor = stack(sizeof(Tensor))
    exchange = c.PyLong_AsLong(kind.exchange)
    if exchange and int32(exchange(array, tensor)):
        return 0
    if not exchange or not tensor.data or not tensor.strides or (tensor.data + tensor.byte_offset) % DIVISIBILITY:
        glance = call_with((kind.glances + ITEMS)[mode], array)
        is_read = glance and read(call, (glance + ITEMS)[1], EXACT) and add_integer(call, (glance + ITEMS)[0])
        c.Py_DecRef(glance)
        return is_read
    rank = int32(tensor.rank_and_dtype) * (mode == EXACT)
    if not add_to_key(call, tensor.device) or not add_to_key(call, tensor.rank_and_dtype >> 32 << 32 | rank):
        return 0
    for i in range(rank):
        if not add_to_key(call, tensor.shape[i]) or not add_to_key(call, tensor.strides[i]):
            return 0
    return add_value(call, tensor.data + tensor.byte_offset)


def add_first_alias(call: Call) -> int:
    """An exact key tells which arrays have one address, since a recording may take one for the other."""
    first = 0
    while call.values[first] != call.values[call.value_count - 1]:
        first += 1
    return add_to_key(call, first)


def read_descriptor(call: Call, descriptor: int, fields: int) -> int:
    for i in range(fields[LENGTH]):
        field = c.PyObject_GetAttr(descriptor, (fields + ITEMS)[i])
        if i == 1 or i == 2:
            is_read = field and add_integers(call, field) and add_to_key(call, call.value_count)
            c.Py_DecRef(field)
        else:
            is_read = read_and_release(call, field, SPECIALIZED if i == 0 else EXACT)
        if not is_read:
            return 0
    return 1


def add_integers(call: Call, sequence: int) -> int:
    if sequence[TYPE] != c.PyList_Type and not int32(c.PyType_IsSubtype(sequence[TYPE], c.PyTuple_Type)):
        return 0
    items = c.PySequence_Tuple(sequence)
    is_added = items
    for i in range(items and items[LENGTH]):
        is_added = is_added and add_integer(call, (items + ITEMS)[i])
    c.Py_DecRef(items)
    return is_added


def gather(call: Call, recipe: Recipe) -> int:
    """Adds the values that do not come from the arguments."""
    for i in range(recipe.guards[LENGTH]):
        answer = call_with((recipe.guards + ITEMS)[i], 0)
        holds = answer and int32(c.PyObject_IsTrue(answer)) == 1
        c.Py_DecRef(answer)
        if not holds:
            return 0
    if call.grid and not add_grid(call, recipe):
        return 0
    stream = call_with(recipe.stream, call.stream)
    is_added = stream and add_integer(call, stream)
    c.Py_DecRef(stream)
    for i in range(recipe.allocators[LENGTH]):
        array = is_added and call_with((recipe.allocators + ITEMS)[i], 0)
        if not array:
            return 0
        call.objects[call.object_count] = array
        call.object_count += 1
        call.key_length = 0  # only the address is of use
        is_added = read(call, array, SPECIALIZED)
    return is_added


def add_grid(call: Call, recipe: Recipe) -> int:
    start = call.value_count
    if int32(c.PyCallable_Check(call.grid)):
        named = named_arguments(call, recipe)
        grid = named and call_with(call.grid, named)
        is_added = grid and add_integers(call, grid)
        c.Py_DecRef(grid)
        c.Py_DecRef(named)
    else:
        is_added = add_integers(call, call.grid)
    is_added = is_added and call.value_count > start
    while is_added and call.value_count < start + 3:
        is_added = add_value(call, 1)
    return is_added and call.value_count == start + 3


def named_arguments(call: Call, recipe: Recipe) -> int:
    named = c.PyDict_Copy(recipe.defaults)
    for i in range(named and recipe.names[LENGTH]):
        if int32(c.PyDict_SetItem(named, (recipe.names + ITEMS)[i], call.objects[i + 1])):
            c.Py_DecRef(named)
            return 0
    return named


def fill(call: Call, recipe: Recipe, buffer: int) -> int:
    c.memcpy(buffer, recipe.template + CONTENTS, recipe.template[LENGTH])
    out = stack(8)
    move: Move
    for move in range(recipe.moves + CONTENTS, recipe.moves + CONTENTS + recipe.moves[LENGTH], sizeof(Move)):
        value = call.values[move.source]
        if value < move.least or value > move.most or (move.unit > 1 and value % move.unit):
            return 0
        out[0] = fp32(value) if move.size == FP32 else value * move.factor
        c.memcpy(buffer + move.offset, out, 4 if move.size == FP32 else move.size)
    for each in range(recipe.maps + CONTENTS, recipe.maps + CONTENTS + recipe.maps[LENGTH], sizeof(Map)):
        if not encode(each, buffer):
            return 0
    return 1


def encode(map: Map, buffer: int) -> int:
    """The driver lists dimensions innermost first, and leaves out the first stride."""
    at = buffer + map.offset
    extents = stack(8 * 5)
    pitches = stack(8 * 5)
    span = map.itemsize
    for i in range(map.rank):
        axis = map.rank - 1 - i
        extents[i] = int32((at + MAP_SIZE + 4 * axis)[0])
        pitches[i] = (buffer + map.strides)[axis] * map.itemsize
        span += pitches[i] * (extents[i] - 1 if extents[i] < SMALL_TENSOR else SMALL_TENSOR)  # so as not to wrap
    address = at[0]
    at[0] = 0
    status = map.encode(
        at, map.type, map.rank, address, extents, pitches + 8, map.box, map.steps, 0, map.swizzle, map.l2, map.fill
    )
    if span < SMALL_TENSOR:  # See workarounds.SMALL_TENSOR_MAPS_FAULT.
        at[LARGE_TENSOR_BIT // 64] &= ~(1 << LARGE_TENSOR_BIT % 64)
    return not int32(status)


def submit(recipe: Recipe, buffer: int) -> int:
    """Gives 0 with an exception. Other threads may run meanwhile, since the driver waits when its queue is full."""
    for number in range(recipe.steps[LENGTH] // sizeof(Step)):
        step: Step = recipe.steps + CONTENTS + number * sizeof(Step)
        start = buffer + step.start
        pointers = start + step.pointers
        for i in range(step.count):
            pointers[i] += start
        thread = c.PyEval_SaveThread()
        status = int32(step.submit(start + step.config, step.function, pointers, 0))
        c.PyEval_RestoreThread(thread)
        if status and not recover(recipe, number, status, buffer):
            return 0
    return 1


def recover(recipe: Recipe, number: int, status: int, buffer: int) -> int:
    arguments = stack(8 * 3)
    arguments[0] = c.PyLong_FromLong(number)
    arguments[1] = c.PyLong_FromLong(status)
    arguments[2] = c.PyLong_FromLong(buffer)
    result = arguments[0] and arguments[1] and arguments[2] and c.PyObject_Vectorcall(recipe.recover, arguments, 3, 0)
    for i in range(3):
        c.Py_DecRef(arguments[i])
    c.Py_DecRef(result)
    return result
