/* Keeps Ctrl-C from aborting the compiled build.
 *
 * CPython runs signal handlers while it multiplies large integers, and mypyc takes any failure
 * there for a lack of memory. setup.py sends mypyc's multiplications here, where a handler's
 * exception is held back until the interpreter next runs.
 */
#undef PyNumber_Multiply
#include <Python.h>

static int is_holding; /* like Python's own signals, repeats count as one */

static int raise_held(void *error) {
    is_holding = 0;
    PyErr_SetRaisedException(error);
    return -1;
}

PyObject *multiply_despite_signals(PyObject *a, PyObject *b) {
    PyObject *product;
    while (!(product = PyNumber_Multiply(a, b)) && PyLong_CheckExact(a) && PyLong_CheckExact(b) &&
           !PyErr_ExceptionMatches(PyExc_MemoryError) &&
           !PyErr_ExceptionMatches(PyExc_OverflowError)) {
        PyObject *error = PyErr_GetRaisedException();
        PyException_SetTraceback(error, Py_None);
        if (is_holding || Py_AddPendingCall(raise_held, error) < 0) {
            Py_DECREF(error);
        } else {
            is_holding = 1;
        }
    }
    return product;
}
