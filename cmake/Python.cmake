# Finds Python, and sets PYTHON_FOLDERS to the folders in which pip's packages may have put headers:
# those of the build's environment, and of the environment that the package is being installed into.

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
find_package(Python3 COMPONENTS Interpreter Development.Module)
shardkeep_require(Python3_Development.Module_FOUND "Python's headers" python3-dev python)

execute_process(
  COMMAND ${Python3_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE PYTHON_FOLDERS COMMAND_ERROR_IS_FATAL ANY)
list(APPEND PYTHON_FOLDERS ${Python3_SITELIB})
