; Running a kernel on the calling thread, for Python. It uses the stable part of Python's
; C API. `direct.py` appends @flush and @restore for the processor.

%Call = type { ptr, i64, ptr, i64 }                    ; as in runtime.ll

@outcome = private constant [3 x i8] c"yL\00"

declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare void @PyBuffer_Release(ptr)
declare ptr @PyMem_RawMalloc(i64)
declare void @PyMem_RawFree(ptr)
declare ptr @PyErr_NoMemory()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @Py_BuildValue(ptr, ...)

; `arrays` is a list of the inputs and then the results, each contiguous. It returns the
; failure, or None, with its code.
define ptr @implicit_ad_direct(ptr %kernel, i64 %bytes, ptr %arrays) {
entry:
  %view = alloca [16 x ptr]                            ; a Py_buffer starts with its data
  %call = alloca %Call
  %count = call i64 @PyList_Size(ptr %arrays)
  %room = add i64 %bytes, 64
  %memory = call ptr @PyMem_RawMalloc(i64 %room)
  %later = getelementptr i8, ptr %memory, i64 63
  %arena = call ptr @llvm.ptrmask.p0.i64(ptr %later, i64 -64)
  %none = icmp eq ptr %memory, null
  br i1 %none, label %full, label %head
full:
  %error = call ptr @PyErr_NoMemory()
  ret ptr %error
head:
  %i = phi i64 [0, %entry], [%next, %note]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %open, label %run
open:
  %array = call ptr @PyList_GetItem(ptr %arrays, i64 %i)
  %status = call i32 @PyObject_GetBuffer(ptr %array, ptr %view, i32 0)
  %opened = icmp eq i32 %status, 0
  br i1 %opened, label %note, label %refused
refused:
  call void @PyMem_RawFree(ptr %memory)
  ret ptr null
note:
  %data = load ptr, ptr %view
  %slot = getelementptr ptr, ptr %arena, i64 %i
  store ptr %data, ptr %slot
  call void @PyBuffer_Release(ptr %view)
  %next = add i64 %i, 1
  br label %head
run:
  ; As within a batch, the kernel asks XLA for no threads.
  store %Call { ptr null, i64 0, ptr null, i64 1 }, ptr %call
  %thread = call ptr @PyEval_SaveThread()
  %mode = call i64 @flush()
  call void %kernel(ptr %call, ptr %arena, i64 0)
  call void @restore(i64 %mode)
  call void @PyMem_RawFree(ptr %memory)
  call void @PyEval_RestoreThread(ptr %thread)
  %last = load %Call, ptr %call
  %failure = extractvalue %Call %last, 0
  %code = extractvalue %Call %last, 1
  %pair = call ptr (ptr, ...) @Py_BuildValue(ptr @outcome, ptr %failure, i64 %code)
  ret ptr %pair
}
