"""The source of the native launcher. Python never runs these functions: `gluon.codegen.host` compiles them.

Every value is a 64-bit word: a number, an address or a Python object. `p[i]` is the i-th word at p, and the annotation
of a variable names the words that it points to. `c.f(...)` calls the C function f.

One call reads its arguments into a key and a list of values, and finds a `Recipe` by that key. The recipe has the bytes
of one or more launches, and says where the values go. A function that returns 0 has given up. Unless it has left an
exception, nothing has been submitted, and the call goes to Python.
"""

# mypy: ignore-errors

from __future__ import annotations

from typing import Any, NamedTuple

from gluon_runtime.cuda import LARGE_TENSOR_BIT, MAP_SIZE, SMALL_TENSOR
from gluon_runtime.native.structures import (
    ARRAY,
    COMPOUND,
    CONSTANT,
    CONTENTS,
    DESCRIPTOR,
    DIVISIBILITY,
    EXACT,
    FLOAT_VALUE,
    GRID,
    HASH_FACTOR,
    ITEMS,
    LENGTH,
    LIST,
    LIST_ITEMS,
    MOST_BYTES,
    MOST_KEY_WORDS,
    MOST_OBJECTS,
    MOST_VALUES,
    SLOTS,
    SPECIALIZED,
    STREAM,
    TUPLE,
    TYPE,
    Form,
    Kind,
    Line,
    Map,
    Move,
    Owner,
    Recipe,
    Slot,
    Step,
)

c = stack = sizeof = int32 = fp32 = imports = None  # the compiler supplies these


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
    key_end: int
    key_limit: int
    values: int
    value_count: int
    objects: int  # the arguments, and then the new arrays, which the call owns
    argument_count: int
    object_count: int
    grid: Any
    stream: Any
    step: Any  # an integer that the call owns, if its recipe has a line


def enter(self: int, arguments: int, count: int, keywords: int) -> int:
    """A function of CPython's kind METH_FASTCALL | METH_KEYWORDS."""
    global imports
    owner: Owner = self + ITEMS
    imports = owner.imports + CONTENTS
    call: Call = stack(sizeof(Call))
    call.owner = owner
    call.values = stack(8 * MOST_VALUES)
    call.objects = stack(8 * MOST_OBJECTS)
    call.value_count = call.argument_count = call.object_count = call.grid = call.stream = call.step = 0
    found = find(call, arguments, count, keywords or owner.no_keywords)
    if found and found[TYPE] == c.PyBytes_Type:
        return found
    if not found and int32(c.PyErr_ExceptionMatches(c.PyExc_Exception[0])):
        c.PyErr_Clear()  # Python will word it
    recipe: Recipe = found + ITEMS
    result = found and gather(call, recipe) and launch(call, recipe) and finish(call, recipe)
    for i in range(call.argument_count, call.object_count):
        c.Py_DecRef(call.objects[i])
    c.Py_DecRef(call.step)
    c.Py_DecRef(found)
    if result or c.PyErr_Occurred():
        return result
    return c.PyObject_Vectorcall(owner.fallback, arguments, count, keywords)


def find(call: Call, arguments: int, count: int, keywords: int) -> int:
    """A new reference to the call's recipe, or to its key."""
    owner: Owner = call.owner
    by_count = c.PyDict_GetItemWithError(owner.forms, keywords)
    found = by_count and look_up(by_count, count)
    if not found:
        return 0
    form: Form = found + ITEMS
    start_key(call, stack(8 * MOST_KEY_WORDS), MOST_KEY_WORDS)
    call.argument_count = call.object_count = count + keywords[LENGTH]
    c.memcpy(call.objects, arguments, 8 * call.object_count)
    c.Py_IncRef(found)  # reading may run Python, and so other threads
    recipe = read_call(call, form.modes + CONTENTS) and recipe_for_key(call, form)
    c.Py_DecRef(found)
    return recipe


def recipe_for_key(call: Call, form: Form) -> int:
    """Python's own hash of the key would take as long as reading it."""
    hash = 0
    for word in range(call.key, call.key_end, 8):
        hash = (hash + (hash >> 29) + word[0]) * HASH_FACTOR
    hash = hash >> 34 & (1 << 30) - 1
    if not add_to_key(call, call.value_count) or not add_to_key(call, hash):
        return 0
    size = call.key_end - call.key
    if form.recipes == c._Py_NoneStruct:
        return c.PyBytes_FromStringAndSize(call.key, size)
    found = look_up(form.recipes, hash)
    recipe: Recipe = found + ITEMS
    if not found or recipe.key[LENGTH] != size or int32(c.memcmp(recipe.key + CONTENTS, call.key, size)):
        found = 0
    i = form.runs[LENGTH]
    while i and not found:
        i -= 1
        found = is_on_line(call, form.runs[LIST_ITEMS][i] + ITEMS) and form.runs[LIST_ITEMS][i]
    c.Py_IncRef(found)
    return found


def is_on_line(call: Call, recipe: Recipe) -> int:
    line: Line = recipe.line + CONTENTS
    key = recipe.key + CONTENTS
    if recipe.key[LENGTH] != call.key_end - call.key:
        return 0
    step = call.key[line.pivot] - key[line.pivot]
    if step < line.first or step > line.last:
        return 0
    for i in range(recipe.key[LENGTH] // 8 - 1):
        if call.key[i] != key[i] + (line + sizeof(Line))[i] * step:
            return 0
    call.step = add_value(call, step) and c.PyLong_FromLong(step)
    return call.step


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


def start_key(call: Call, start: int, most: int) -> int:
    call.key = call.key_end = start
    call.key_limit = start + 8 * most
    return 1


def add_to_key(call: Call, word: int) -> int:
    end = call.key_end
    if end == call.key_limit:
        return 0
    end[0] = word
    call.key_end = end + 8
    return 1


def add_value(call: Call, word: int) -> int:
    if call.value_count == MOST_VALUES:
        return 0
    call.values[call.value_count] = word
    call.value_count += 1
    return 1


def add_integer(call: Call, value: int) -> int:
    number = c.PyLong_AsLong(value)
    if number == -1 and c.PyErr_Occurred():
        c.PyErr_Clear()
        return 0
    return add_value(call, number)


def read_call(call: Call, modes: int) -> int:
    owner: Owner = call.owner
    for i in range(owner.contexts[LENGTH]):
        if not read_and_release(call, call_with((owner.contexts + ITEMS)[i], 0), EXACT):
            return 0
    for i in range(call.argument_count):
        if modes[i] == GRID:
            call.grid = call.objects[i]
        elif modes[i] == STREAM:
            call.stream = call.objects[i]
            if not add_to_key(call, call.stream == c._Py_NoneStruct):
                return 0
        elif not read(call, call.objects[i], modes[i]):
            return 0
    return 1


def read_and_release(call: Call, value: int, mode: int) -> int:
    is_read = value and read(call, value, mode)
    c.Py_DecRef(value)
    return is_read


def read(call: Call, value: int, mode: int) -> int:
    """In the key, an object starts with its type, or is a singleton or an odd number for a constant."""
    type = value[TYPE]
    if type == c.PyLong_Type:
        return add_to_key(call, type) and read_integer(call, value, mode)
    if type == c.PyBool_Type and mode == SPECIALIZED:
        return add_to_key(call, type) and add_value(call, value == c._Py_TrueStruct)
    if type == c.PyBool_Type or value == c._Py_NoneStruct:
        return add_to_key(call, value)
    if type == c.PyFloat_Type:
        bits = value[FLOAT_VALUE]
        return add_to_key(call, type) and (add_to_key(call, bits) if mode == EXACT else add_value(call, bits))
    kind: Kind = kind_of(call, value)
    if not kind:
        return 0
    if kind.code == CONSTANT or (kind.code == COMPOUND and mode == EXACT):
        return read_constant(call, value)
    if not add_to_key(call, type):
        return 0
    if kind.code == ARRAY:
        return read_array(call, value, kind, mode) and (mode != EXACT or add_first_alias(call))
    if kind.code == TUPLE or kind.code == LIST:
        return read_items(call, value, mode, kind.code == LIST)
    return kind.code == DESCRIPTOR and mode == SPECIALIZED and read_descriptor(call, value, kind.fields)


def slot_for(table: int, value: int) -> int:
    return table + CONTENTS + (value * HASH_FACTOR >> 40 & SLOTS - 1) * sizeof(Slot)


def kind_of(call: Call, value: int) -> int:
    owner: Owner = call.owner
    slot: Slot = slot_for(owner.kinds, value[TYPE])
    if slot.object == value[TYPE]:
        return slot.word
    found = call_with(owner.kind_of, value)
    if not found:
        return 0
    slot.object = value[TYPE]
    slot.word = kind = found + CONTENTS
    c.Py_DecRef(found)
    return kind


def read_constant(call: Call, value: int) -> int:
    """A slot owns its constant, so that the address stays taken."""
    owner: Owner = call.owner
    slot: Slot = slot_for(owner.constants, value)
    if slot.object == value:
        return add_to_key(call, slot.word)
    found = call_with(owner.number_of, value)
    if not found:
        return 0
    number = c.PyLong_AsLong(found)
    c.Py_DecRef(found)
    if number & 1:
        evicted = slot.object
        c.Py_IncRef(value)
        slot.object = value
        slot.word = number
        c.Py_DecRef(evicted)
    return add_to_key(call, number | 1)


def read_integer(call: Call, value: int, mode: int) -> int:
    number = c.PyLong_AsLong(value)
    if number == -1 and c.PyErr_Occurred():
        return 0
    if mode == EXACT:
        return add_to_key(call, number)
    traits = (number == 1) | (number & DIVISIBILITY - 1 == 0) << 1 | (number == int32(number)) << 2
    return add_value(call, number) and add_to_key(call, traits)


def read_items(call: Call, items: int, mode: int, is_list: int) -> int:
    """A list may change whenever Python runs."""
    i = 0
    while i < items[LENGTH]:
        if is_list:
            item = items[LIST_ITEMS][i]
            c.Py_IncRef(item)
            is_read = read_and_release(call, item, mode)
        else:
            is_read = read(call, (items + ITEMS)[i], mode)
        if not is_read:
            return 0
        i += 1
    return add_to_key(call, 0)  # in place of a type, which ends the sequence


def read_array(call: Call, array: int, kind: Kind, mode: int) -> int:
    """Few arrays are unaligned or empty, and only Python can tell which of those are sound."""
    tensor: Tensor = stack(sizeof(Tensor))
    exchange = kind.exchange
    if exchange and int32(exchange(array, tensor)):
        return 0
    if not exchange or not tensor.data or not tensor.strides or tensor.data + tensor.byte_offset & DIVISIBILITY - 1:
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
    """Only takes plain integers, so that no Python runs."""
    if sequence[TYPE] == c.PyList_Type:
        items = sequence[LIST_ITEMS]
    elif sequence[TYPE] == c.PyTuple_Type or int32(c.PyType_IsSubtype(sequence[TYPE], c.PyTuple_Type)):
        items = sequence + ITEMS
    else:
        return 0
    for i in range(sequence[LENGTH]):
        if items[i][TYPE] != c.PyLong_Type or not add_integer(call, items[i]):
            return 0
    return 1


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
        array = is_added and call_with((recipe.allocators + ITEMS)[i], call.step)
        if not array:
            return 0
        call.objects[call.object_count] = array
        call.object_count += 1
        start_key(call, stack(8 * 16), 16)  # only the address is of use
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


def launch(call: Call, recipe: Recipe) -> int:
    buffer = stack(MOST_BYTES)
    return fill(call, recipe, buffer) and submit(recipe, buffer)


def fill(call: Call, recipe: Recipe, buffer: int) -> int:
    c.memcpy(buffer, recipe.template + CONTENTS, recipe.template[LENGTH])
    move: Move
    for move in range(recipe.moves + CONTENTS, recipe.moves + CONTENTS + recipe.moves[LENGTH], sizeof(Move)):
        value = call.values[move.source] * move.slope + move.base
        if value < move.least or value > move.most or value & move.zeros:
            return 0
        place = buffer + move.offset
        place[0] = place[0] & ~move.mask | (value * move.factor if move.factor else fp32(value)) & move.mask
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
        for i in range(step.pointer_count):
            pointers[i] += start
        thread = c.PyEval_SaveThread()
        status = int32(step.submit(start + step.config, step.function, pointers, 0))
        c.PyEval_RestoreThread(thread)
        if status and not recover(recipe, number, status, buffer):
            return 0
    return 1


def finish(call: Call, recipe: Recipe) -> int:
    if recipe.finish[TYPE] != c.PyTuple_Type:
        return c.PyObject_Vectorcall(recipe.finish, call.objects, call.object_count, 0)
    c.Py_IncRef((recipe.finish + ITEMS)[0])
    return (recipe.finish + ITEMS)[0]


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
